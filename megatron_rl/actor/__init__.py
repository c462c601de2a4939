"""Everything that imports Megatron. Call `compat.import_megatron` before importing any other module here."""

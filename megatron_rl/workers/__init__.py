"""The processes that the driver calls: ranks in this process, under torchrun or on Ray, and SGLang's servers."""

"""What the commands other than `train` do: doctor, curation, report, plan and score."""

"""What every job runs: the party's loop, the scheduler's loop and the pipeline schedule."""

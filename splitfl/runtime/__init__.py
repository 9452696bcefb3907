"""The party and the scheduler."""

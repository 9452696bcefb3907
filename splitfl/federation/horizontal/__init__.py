"""What the owners of a federation add up among themselves, without anyone seeing a share."""

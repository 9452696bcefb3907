"""`splitfl audit`: the provider's attacks on the owner's own run."""

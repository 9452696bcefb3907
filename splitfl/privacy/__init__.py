"""Who could read what, the owner's defences, masking, and the audit that measures them."""

"""Job and site settings: their schema, their files, and what the processes must agree on."""

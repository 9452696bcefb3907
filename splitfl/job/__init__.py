"""Job and site settings: their schema and files, the topology, and what the processes must agree on."""

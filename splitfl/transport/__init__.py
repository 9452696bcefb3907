"""Links between processes, in memory or over gRPC."""

"""The data service: batches over gRPC."""

"""gRPC through grpcio."""

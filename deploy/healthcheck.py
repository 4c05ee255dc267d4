"""Exits with 0 if the service on this port is serving. It needs no token."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)])
try:
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=3)
except grpc.RpcError as error:
    sys.exit(error.details())
sys.exit(reply.status != health_pb2.HealthCheckResponse.SERVING)

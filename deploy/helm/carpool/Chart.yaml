apiVersion: v2
name: carpool
description: A gRPC model server with batching that needs no tuning
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"

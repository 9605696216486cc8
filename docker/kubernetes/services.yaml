apiVersion: v1
kind: Service
metadata:
  name: boxcull
spec:
  selector:
    app.kubernetes.io/name: boxcull
  ports:
    - { name: http, port: 8000, targetPort: http, appProtocol: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
# A Service balances connections, and gRPC keeps to one. This name gives every ready pod's address,
# so that a client can balance its requests itself, as boxcull_client does.
apiVersion: v1
kind: Service
metadata:
  name: boxcull-pods
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: boxcull
  ports:
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }

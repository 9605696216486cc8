apiVersion: apps/v1
kind: Deployment
metadata:
  name: boxcull
spec: # the autoscaler sets the number of replicas
  selector:
    matchLabels:
      app.kubernetes.io/name: boxcull
  template:
    metadata:
      labels:
        app.kubernetes.io/name: boxcull
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      shareProcessNamespace: true # the pod's first process reaps the models' after a restart
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: boxcull
      containers:
        - name: server
          image: boxcull:0.1.0 # replace with the name under which you pushed it
          args: ["--device=gpu"]
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          resources:
            requests: { cpu: "4", memory: 12Gi }
            limits: { memory: 12Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          startupProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Triton stays "live" with a dead model. The launcher restarts that; this is the last
          # resort, and leaves it five minutes to load the models again.
          livenessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
          lifecycle:
            preStop: # keep answering until the services have stopped sending
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: cache, mountPath: /var/cache/boxcull }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
        - name: cache
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: boxcull
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: boxcull

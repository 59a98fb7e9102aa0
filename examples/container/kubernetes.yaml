# Put your image's name below, then: kubectl apply --filename examples/container/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embeddings
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # so that an update needs no spare GPU
  selector:
    matchLabels: {app: embeddings}
  template:
    metadata:
      labels: {app: embeddings}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # more than the pause below and gunicorn's 30 seconds
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: embeddings:1
          env:
            - {name: GPUPOOL_DEVICES, value: cuda}  # with no GPU, fail instead of using the CPU
            # To run Celery too:
            # - {name: CELERY_BROKER_URL, value: "redis://redis:6379"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # five minutes, as the pool mends itself unless the GPU has gone
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]  # requests still arrive while the pod is taken out of the Service
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: embeddings
spec:
  selector: {app: embeddings}
  ports:
    - {name: http, port: 80, targetPort: http}

# kubectl apply -f deploy/kubernetes.yaml
# An example that has not been run on a cluster. It needs a Secret `mdha` with an `api-key`, a volume claim `mdha-models`
# that holds the bundle with its engine, and the Dockerfile's `tensorrt` image in a registry of yours.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mdha
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # A release then needs no spare GPU.
  selector:
    matchLabels: {app: mdha}
  template:
    metadata:
      labels: {app: mdha}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 330  # More than --shutdown-delay and --request-timeout together.
      containers:
        - name: mdha
          image: registry.example.com/mdha:tensorrt
          args: [demo=/models/demo, --shutdown-delay=15, --public-metrics]  # After the image's `mdha serve`.
          env:
            - name: MDHA_API_KEY
              valueFrom:
                secretKeyRef: {name: mdha, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          startupProbe:  # Ten minutes to hash, load, self-check and warm up.
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 120
          readinessProbe:  # It fails within --shutdown-delay.
            httpGet: {path: /ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: mdha-models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: mdha
spec:
  selector: {app: mdha}
  ports:
    - {name: http, port: 8000, targetPort: http}

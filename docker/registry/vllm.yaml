# vLLM on a model that is mounted as an image. Set the server's image, and the digest that the export job printed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: support-vllm
spec:
  selector:
    matchLabels: {app: support-vllm}
  template:
    metadata:
      labels: {app: support-vllm}
    spec:
      imagePullSecrets:
        - name: registry
      containers:
        - name: server
          image: registry.example.com/vllm
          command: [vllm, serve, /image/models, --host, 0.0.0.0, --port, "8000"]
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: model, mountPath: /image, readOnly: true}
      volumes:
        - name: model
          image:
            reference: registry.example.com/models/support@sha256:0000000000000000000000000000000000000000000000000000000000000000

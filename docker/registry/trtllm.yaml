# TensorRT-LLM on a model that is mounted as an image. Set the server's image, and the digest that the export job printed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: support-trtllm
spec:
  selector:
    matchLabels: {app: support-trtllm}
  template:
    metadata:
      labels: {app: support-trtllm}
    spec:
      imagePullSecrets:
        - name: registry
      containers:
        - name: server
          image: registry.example.com/tensorrt-llm
          command: [trtllm-serve, /image/models, --host, 0.0.0.0, --port, "8000"]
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

# A pod that is evicted or killed is replaced, and the new one resumes. Set the image, the recipe and the secret:
#   kubectl create secret generic weightcast --from-env-file=credentials.env
#   kubectl apply --filename docker/kubernetes-job.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: weightcast-recipe
data:
  recipe.toml: |
    version = 1
    source = "s3://my-bucket/checkpoints/llama"

    [[export]]
    target = "trtllm"
    out = "s3://my-bucket/exports/llama-tp4"
    tp = 4
---
apiVersion: batch/v1
kind: Job
metadata:
  name: weightcast
spec:
  backoffLimit: 5
  podFailurePolicy:
    rules:
      # A refusal or a failed verification would only happen again.
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weightcast
          image: registry.example.com/weightcast
          args: [apply, /recipe/recipe.toml, --json]
          envFrom:
            - secretRef: {name: weightcast}
          resources:
            requests: {cpu: "2", memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: recipe, mountPath: /recipe, readOnly: true}
      volumes:
        - name: recipe
          configMap: {name: weightcast-recipe}

# Merges an adapter, quantises, checks the cost, and pushes the result as an image. A killed pod's successor resumes.
#   kubectl create secret docker-registry registry --docker-server=registry.example.com ...
#   kubectl apply --filename docker/registry/export-job.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: weightcast-recipe
data:
  recipe.toml: |
    version = 1
    source = "Qwen/Qwen3-8B"
    lora = "s3://my-bucket/adapters/support"
    max_kl = 0.1

    [[export]]
    target = "hf"
    out = "oci://registry.example.com/models/support:vllm-1"
    for = "vllm"
    quant = "int4-group"
    calibrate = "builtin"

    [[export]]
    target = "hf"
    out = "oci://registry.example.com/models/support:trtllm-1"
    for = "trtllm"
    quant = "fp8-static"
    calibrate = "builtin"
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
          env:
            - {name: REGISTRY_AUTH_FILE, value: /registry/.dockerconfigjson}
            - {name: XDG_CACHE_HOME, value: /cache}
          envFrom:
            - secretRef: {name: weightcast}
          resources:
            requests: {cpu: "8", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: recipe, mountPath: /recipe, readOnly: true}
            - {name: registry, mountPath: /registry, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: recipe
          configMap: {name: weightcast-recipe}
        - name: registry
          secret: {secretName: registry}
        # GPTQ keeps its codes here. An export without calibration needs no such volume.
        - name: cache
          emptyDir: {}

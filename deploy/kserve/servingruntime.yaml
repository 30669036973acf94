# Set the image to where you pushed yours. For every namespace, make it a ClusterServingRuntime.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: carpool
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  # None is selected automatically: an InferenceService asks for `runtime: carpool`.
  # The last two need an image with the extra for their framework.
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: python, version: "3"}
    - {name: pytorch, version: "2"}
    - {name: tensorflow, version: "2"}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: carpool:0.1.0
      command: [carpool]
      # KServe downloads the model to /mnt/models, and fills in the InferenceService's name.
      # The models of a repository, such as NAME/1/model.onnx, keep their own names.
      args:
        - serve
        - /mnt/models
        - "--model-name={{.Name}}"
        - --http-port=8080
        - --port=9000
        - --log-format=json
        - --strict-start
        - --drain-delay-s=5
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}

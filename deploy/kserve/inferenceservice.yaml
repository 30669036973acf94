# The claim `models` holds digits/model.onnx, or digits/1/model.onnx and further versions, or
# a Triton repository: digits/NAME/1/model.onnx.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
spec:
  predictor:
    model:
      runtime: carpool
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://models/digits

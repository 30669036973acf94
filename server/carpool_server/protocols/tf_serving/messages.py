"""TF Serving's message classes, from a pool of our own."""

from typing import Any

from carpool_protos import foreign


def _serving(name: str) -> Any:
    return foreign.message_class("tf_serving", f"tensorflow.serving.{name}")


PREDICTION_SERVICE = foreign.service("tf_serving", "tensorflow.serving.PredictionService")
MODEL_SERVICE = foreign.service("tf_serving", "tensorflow.serving.ModelService")

TensorProto = foreign.message_class("tf_serving", "tensorflow.TensorProto")

ModelSpec = _serving("ModelSpec")
Input = _serving("Input")
PredictRequest = _serving("PredictRequest")
PredictResponse = _serving("PredictResponse")
ClassificationRequest = _serving("ClassificationRequest")
ClassificationResponse = _serving("ClassificationResponse")
RegressionRequest = _serving("RegressionRequest")
RegressionResponse = _serving("RegressionResponse")
MultiInferenceRequest = _serving("MultiInferenceRequest")
MultiInferenceResponse = _serving("MultiInferenceResponse")
GetModelMetadataRequest = _serving("GetModelMetadataRequest")
GetModelMetadataResponse = _serving("GetModelMetadataResponse")
SignatureDefMap = _serving("SignatureDefMap")

GetModelStatusRequest = _serving("GetModelStatusRequest")
GetModelStatusResponse = _serving("GetModelStatusResponse")
ReloadConfigRequest = _serving("ReloadConfigRequest")
ReloadConfigResponse = _serving("ReloadConfigResponse")

ModelServerConfig = _serving("ModelServerConfig")
BatchingParameters = _serving("BatchingParameters")
MonitoringConfig = _serving("MonitoringConfig")
SSLConfig = _serving("SSLConfig")
PredictionLog = _serving("PredictionLog")

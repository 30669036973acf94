"""MLServer merges and splits batches itself."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse
from one_thread import open_session


class Model(MLModel):
    async def load(self) -> bool:
        self.session = open_session()
        self.output = self.session.get_outputs()[0].name
        return True

    async def predict(self, request: InferenceRequest) -> InferenceResponse:
        feeds = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in request.inputs}
        (batch,) = self.session.run(None, feeds)
        outputs = [NumpyCodec.encode_output(self.output, batch)]
        return InferenceResponse(model_name=self.name, outputs=outputs)

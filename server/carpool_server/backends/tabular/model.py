"""Opens a file with the library that it belongs to."""

import logging
import warnings
import weakref
from collections.abc import Mapping
from datetime import date
from pathlib import Path

from carpool_batching import InvalidInput, Session
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import Array
from carpool_batching.core.tables import with_gaps
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.python.imports import ModelPackage, working_for
from carpool_server.backends.tabular import mlflow_folder
from carpool_server.backends.tabular.boosters import LightGbmModel, XGBoostModel, in_a_line
from carpool_server.backends.tabular.mlmodel import MlModel
from carpool_server.backends.tabular.predictor import Predictor
from carpool_server.backends.tabular.probing import find_examples, first_failure, settle_types
from carpool_server.backends.tabular.session import sessions_of

logger = logging.getLogger(__name__)

_BOOSTERS: Mapping[str, type[XGBoostModel | LightGbmModel]] = {
    **dict.fromkeys((".ubj", ".json", ".xgb"), XGBoostModel),
    **dict.fromkeys((".txt", ".lgb"), LightGbmModel),
}
_IN_THE_EXTRA = ("joblib", "lightgbm", "sklearn", "skops", "xgboost", "yaml")
# They warn of each batch with an odd value in it, which is for no operator to act on.
_TALKATIVE = r"(sklearn|xgboost|lightgbm|scipy|carpool_server\.backends\.tabular)(\.|$)"


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    if options.cuda_index() is not None:
        raise options.missing_device("tabular models run on the CPU")
    warnings.filterwarnings("ignore", module=_TALKATIVE)
    saved, remarks = None if path.suffix else MlModel.read(path), list[str]()
    try:
        predictor = _open(path, saved, options, remarks)
        if saved:
            mlflow_folder.with_signature(predictor, saved)
        settle_types(predictor, options)
        examples = {} if options.stateful else find_examples(predictor)
        trial = examples or _sample_rows(predictor, options)
        failure = None if trial or options.stateful else first_failure(predictor)
        if failure and not isinstance(failure, ValueError | InvalidInput) and any(remarks):
            raise failure
        sessions = sessions_of(predictor, examples, trial)
    except ModuleNotFoundError as error:
        raise LoadError(_missing(path, error, saved)) from None
    except Exception as error:
        if not any(remarks):
            raise
        cause = error if isinstance(error, LoadError) else f"{path.name} fails: {in_a_line(error)}"
        raise LoadError(f"{cause}{remarks[0]}") from None
    if any(remarks):
        logger.warning("%s may not answer as it did%s", path.name, remarks[0])
    return sessions


def _open(path: Path, saved: MlModel | None, options: LoadOptions, remarks: list[str]) -> Predictor:
    if saved and not saved.flavor:
        return mlflow_folder.PythonFunction(saved, options)
    file = saved.file if saved else path
    if kind := _BOOSTERS.get(file.suffix.lower()):
        booster = kind(file.read_bytes(), file.name, options)
        # As MLflow's own server answers.
        booster.scores_as_prediction = bool(
            saved and str(saved.detail("model_class")).endswith("Booster")
        )
        return booster
    code = saved and saved.detail("code")
    package = ModelPackage(saved.inside(code) if saved and code else file.parent, options.frozen)
    try:
        with working_for(package):
            predictor = _of_pickle(file, saved, options, remarks)
    except BaseException:
        package.close()
        raise
    weakref.finalize(predictor, package.close)
    return predictor


def _of_pickle(
    file: Path, saved: MlModel | None, options: LoadOptions, remarks: list[str]
) -> Predictor:
    from carpool_server.backends.tabular.estimator import Estimator, check_is_model, unpickle

    model, remark = unpickle(file)
    remarks.append(remark)
    match f"{type(model).__module__.partition('.')[0]}.{type(model).__name__}":
        case "xgboost.Booster":
            return XGBoostModel(bytes(model.save_raw()), file.name, options)
        case "lightgbm.Booster":
            return LightGbmModel(model.model_to_string().encode(), file.name, options)
    check_is_model(model, file.name)
    if saved:
        return Estimator(model, options, mlflow_folder.signature_names(saved), saved.method)
    return Estimator(model, options)


def _sample_rows(predictor: Predictor, options: LoadOptions) -> dict[str, Array]:
    dtypes = {c.name: c.dtype or "float64" for c in predictor.columns if not c.is_dropped}
    if options.stateful or not dtypes.keys() <= options.sample.keys():
        return {}
    sample = {n: [str(x) if isinstance(x, date) else x for x in options.sample[n]] for n in dtypes}
    return {n: cast(n, with_gaps(sample[n], dtype), dtype) for n, dtype in dtypes.items()}


def _missing(path: Path, error: ModuleNotFoundError, saved: MlModel | None) -> str:
    module = (error.name or str(error)).partition(".")[0]
    if module in _IN_THE_EXTRA:
        fix = "pip install 'carpool-serving[tabular]'"
    else:
        fix = "install it, or if it is your own, put it beside the model"
    missing = mlflow_folder.missing_requirements(saved) if saved else []
    lacks = (
        f" (of its requirements.txt, these are missing: {', '.join(missing)})" if missing else ""
    )
    return f"{path.name} needs {module}, which is not installed{lacks}: {fix}"

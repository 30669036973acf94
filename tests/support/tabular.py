"""Small tables, models fitted on them, and a way to post to a server."""

import functools
import json
import urllib.error
import urllib.request

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, TEXTS = ["age", "monthly fee"], ["plan", "region"]


def customers(rows=300, gaps=True, seed=0):
    """Its text has values that a careless reader would take for a number and for a gap."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 80, rows).astype(float),
            "plan": random.choice(["basic", "007", "7", "plus"], rows),
            "monthly fee": random.uniform(5, 2000, rows).round(2),
            "region": random.choice(["NA", "EU", "APAC"], rows),
        }
    )
    risk = frame.age / 40 + frame.plan.isin(["007", "plus"]) - (frame.region == "NA")
    risk += frame["monthly fee"] / 2000 + random.normal(0, 0.2, rows)
    return frame.mask(random.random(frame.shape) < 0.1 * gaps), risk


def preparation():
    texts = make_pipeline(SimpleImputer(strategy="constant", fill_value="?"), OneHotEncoder())
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return ColumnTransformer([("numbers", numbers, NUMBERS), ("texts", texts, TEXTS)])


@functools.cache
def churn():
    frame, risk = customers()
    labels = np.where(risk > 1.8, "leaves", "stays")
    return make_pipeline(preparation(), LogisticRegression()).fit(frame, labels)


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    joblib.dump(model, path)
    return path


def records(frame):
    return json.loads(frame.to_json(orient="records", double_precision=15))


def post(server, path, body, content_type=None):
    """The status and the JSON of the reply. Without a type it has the one that curl gives."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": content_type} if content_type else {}
    request = urllib.request.Request(f"http://{server.http_address}{path}", data, headers)
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)

"""Models of tables: scikit-learn, XGBoost, LightGBM, and MLflow's folders of those."""

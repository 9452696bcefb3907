"""Online scoring: `POST /v1/predict`, and the partners that stand by for it."""

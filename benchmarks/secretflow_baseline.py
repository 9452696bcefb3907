"""The credit table on SecretFlow, as one process for each owner: the intersection, and then one of its two models.

python benchmarks/secretflow_baseline.py OWNER FOLDER MODEL PORT PORT PORT PORT

It imports no splitfl, because SecretFlow needs Python 3.10. The bank writes the held-out rows' scores to FOLDER.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

OWNERS, LABEL, _BINS = ("bank", "insurer"), "default.payment.next.month", 16


def _read(folder: Path, owner: str, key: str) -> Any:
    import pandas as pd

    return pd.read_csv(folder / f"{owner}-{key}.csv", dtype={"id": str})


def _numbers(table: Any) -> np.ndarray:
    return table.drop(columns=["id", LABEL], errors="ignore").to_numpy(float)


def _steps(table: Any, training: Any) -> np.ndarray:
    """For each quantile of each column, whether a row lies above it. It makes a linear model a scorecard."""
    found = []
    for column, trained in zip(_numbers(table).T, _numbers(training).T, strict=True):
        cuts = np.unique(np.quantile(trained, np.arange(1, _BINS) / _BINS))
        found.append((column[:, None] > cuts) - (trained[:, None] > cuts).mean(0))
    return np.concatenate(found, 1)


def _trees(x: dict[str, Any], y: Any, bank: Any) -> Any:
    """SecureBoost, under the Okamoto-Uchiyama scheme."""
    import secretflow as sf
    import spu
    from secretflow.ml.boost.sgb_v import Sgb, get_classic_XGB_params

    settings = {
        "sk_keeper": {"party": "bank"},
        "evaluators": [{"party": "insurer"}],
        "mode": "PHEU",
        "he_parameters": {"schema": "ou", "key_pair": {"generate": {"bit_size": 2048}}},
        "encoding": {"cleartext_type": "DT_I32", "encoder": "IntegerEncoder", "encoder_args": {"scale": 1}},
    }
    model = Sgb(sf.HEU(settings, spu.FieldType.FM128)).train(get_classic_XGB_params(), x["train"], y)
    return model.predict(x["eval"], bank)


def _linear(x: dict[str, Any], y: Any, bank: Any, device: Any) -> Any:
    """Logistic regression on secret shares."""
    from secretflow.ml.linear.ss_sgd import SSRegression

    model = SSRegression(device)
    model.fit(x["train"], y, epochs=5, learning_rate=0.3, batch_size=1024)
    return model.predict(x["eval"], to_pyu=bank)


def main(owner: str, folder: Path, model: str, ports: list[str]) -> None:
    import secretflow as sf
    from secretflow.data import FedNdarray, PartitionWay

    addresses = [f"127.0.0.1:{port}" for port in ports]
    parties = {name: {"address": address} for name, address in zip(OWNERS, addresses, strict=False)}
    sf.init(ray_mode=False, cluster_config={"parties": parties, "self_party": owner}, logging_level="warning")
    nodes = [{"party": name, "address": address} for name, address in zip(OWNERS, addresses[2:], strict=True)]
    device = sf.SPU({"nodes": nodes, "runtime_config": {"protocol": "SEMI2K", "field": "FM128"}})
    sites = [sf.PYU(name) for name in OWNERS]
    tables = {
        key: device.psi_df("id", [site(_read)(folder, site.party, key) for site in sites], "bank")
        for key in ("train", "eval")
    }
    encode = _steps if model == "linear" else lambda table, _: _numbers(table)
    x = {}
    for key, own in tables.items():
        parts = {site: site(encode)(*pair) for site, *pair in zip(sites, own, tables["train"], strict=True)}
        x[key] = FedNdarray(parts, PartitionWay.VERTICAL)
    bank = sites[0]
    y = FedNdarray(
        {bank: bank(lambda table: table[[LABEL]].to_numpy(float))(tables["train"][0])}, PartitionWay.VERTICAL
    )
    scores = _linear(x, y, bank, device) if model == "linear" else _trees(x, y, bank)

    def write(table: Any, found: Any) -> None:
        (folder / "scores.json").write_text(json.dumps([table[LABEL].tolist(), np.ravel(found).tolist()]))

    sf.wait(bank(write)(tables["eval"][0], scores.partitions[bank]))
    sf.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4:])

"""The dashboard, the alert rules and the manual name the metrics that a server really has."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from client_models import CODES, started  # noqa: F401 (a fixture)

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy" / "monitoring"
RULES = {rule["alert"]: rule for rule in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]}
PANELS = json.loads((FOLDER / "grafana" / "dashboards" / "qlstm.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
METRIC = re.compile(r"\b(?:qlstm|process)_[a-z_]+")
# For each alert, a sample a minute of a series that must set it off.
TROUBLE = {
    "QlstmDown": ('up{job="qlstm"}', "0x20"),
    "QlstmRestarting": ('process_start_time_seconds{job="qlstm"}', "0+1x20"),
    "QlstmWorkersDying": ("qlstm_worker_deaths_total", "0+1x20"),
    "QlstmStoreFailing": ("qlstm_store_errors_total", "0+1x20"),
    "QlstmCheckpointsLate": ("qlstm_checkpoint_age_seconds", "0+60x20"),
    "QlstmServerErrors": ('qlstm_errors_total{code="device_error"}', "0x15 1x5"),
    "QlstmOverloaded": ('qlstm_errors_total{code="queue_full"}', "0+1x20"),
    "QlstmQueueSlow": ('qlstm_queue_wait_seconds_bucket{le="1.0"}', "0+1x20"),
    "QlstmModelBroken": ("qlstm_models_broken", "1x20"),
}
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


@pytest.fixture(scope="module")
def families(started):  # noqa: F811
    path = started.open("small")
    for codes in CODES[0]:
        started.call("POST", f"{path}/step", input=codes)
    return list(text_string_to_metric_families(started.http.get("/metrics").text))


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("query", [*QUERIES, *(rule["expr"] for rule in RULES.values())])
def test_a_query_names_real_metrics_and_labels(families, query):
    samples = [sample for family in families for sample in family.samples if sample.name in METRIC.findall(query)]
    assert {sample.name for sample in samples} == set(METRIC.findall(query))
    grouped = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
    assert grouped <= {"instance"}.union(*(sample.labels for sample in samples))
    for codes in re.findall(r'code=~"(.*?)"', query):
        assert set(codes.split("|")) <= {sample.labels["code"] for sample in samples}


def test_the_manual_lists_every_metric(families):
    listed = {name.removesuffix("_total") for name in METRIC.findall((ROOT / "docs" / "operations.md").read_text())}
    assert listed == {each.name for each in families if each.name.startswith("qlstm_") and "_created" not in each.name}


def test_batches_are_timed(families, started):  # noqa: F811
    batches = started.metric("qlstm_batch_sessions_count")
    assert batches == started.metric("qlstm_queue_wait_seconds_count") == len(CODES[0])
    busy = started.metric("qlstm_device_busy_seconds_total")
    assert busy == pytest.approx(started.metric("qlstm_batch_seconds_sum"))  # None of these overlapped.


def test_clients_cannot_add_labels(families, started):  # noqa: F811
    for path in ("/made-up", "/v1/sessions/made-up", "/v1/models/made-up", "/v2/models/made-up"):
        assert started.http.get(path).status_code == 404
    assert "made-up" not in started.http.get("/metrics").text + started.log


@needs_promtool
def test_prometheus_takes_the_configuration_and_the_dashboards_queries(tmp_path):
    promtool("check", "config", FOLDER / "prometheus.yml")
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "queries.yml")


@needs_promtool
def test_each_alert_fires_on_its_trouble_alone(tmp_path):
    assert TROUBLE.keys() == RULES.keys()
    cases = []
    hanging_store = "QlstmStoreFailing", ("qlstm_store_failing", "1x20")
    for alert, (series, values) in [*TROUBLE.items(), hanging_store]:
        inputs = {'up{job="qlstm"}': "1x20", series: values}
        if 'le="1.0"' in series:
            inputs[series.replace("1.0", "+Inf")] = values
        firing = {"labels": f'{{alertname="{alert}"}}', "value": 1}
        check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "19m"}
        cases.append(
            {
                "interval": "1m",
                "input_series": [{"series": name, "values": each} for name, each in inputs.items()],
                "promql_expr_test": [check | {"exp_samples": [firing]}],
            }
        )
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": cases}))
    promtool("test", "rules", tmp_path / "cases.yml")

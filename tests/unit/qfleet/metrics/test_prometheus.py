from qfleet.metrics.prometheus import PrometheusSink
from qfleet.metrics.sink import MetricsRecord
from qfleet_core.settings import MetricsSettings
from tests.support.http_client import fetch_text


def create_record(actor_count):
    components = [{"role": "actor", "index": i, "epsilon": 0.5} for i in range(actor_count)]
    return MetricsRecord({"env_steps": 7, "components": components})


def test_prometheus_sink_with_default_settings_serves_latest_record_on_loopback():
    settings = MetricsSettings()
    sink = PrometheusSink()
    with sink.serve_metrics(settings.host, settings.port) as url:
        assert url.startswith("http://127.0.0.1:")
        sink.write_record(create_record(actor_count=4))
        text = fetch_text(url)
        assert "qfleet_env_steps_total 7.0" in text
        assert text.count("qfleet_actor_epsilon{") == 4
        sink.write_record(create_record(actor_count=2))
        assert fetch_text(url).count("qfleet_actor_epsilon{") == 2

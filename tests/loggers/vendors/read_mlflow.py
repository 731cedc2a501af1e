from answer import answer, new_run
from mlflow import MlflowClient

client = MlflowClient()


def read(name):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (found,) = client.search_runs(experiments, f"run_name = '{name}'")
    run = new_run()
    for key in found.data.metrics:
        history = client.get_metric_history(found.info.run_id, key)
        run["series"][key] = sorted([point.step, point.value] for point in history)
    project = client.get_experiment(found.info.experiment_id).name
    return run | {
        "parameters": found.data.params,
        "tags": found.data.tags,
        "status": found.info.status,
        "project": project,
    }


answer(read)

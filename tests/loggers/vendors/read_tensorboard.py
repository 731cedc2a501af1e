from answer import answer, new_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2


def read(folder):
    events = EventAccumulator(folder, size_guidance={"scalars": 0, "histograms": 0, "tensors": 0}).Reload()
    run = new_run()
    for tag in events.Tags()["scalars"]:
        run["series"][tag] = [[point.step, point.value] for point in events.Scalars(tag)]
    for tag in events.Tags()["histograms"]:
        latest = events.Histograms(tag)[-1]
        assert len(latest.histogram_value.bucket_limit) == len(latest.histogram_value.bucket)
        run["histograms"][tag] = [latest.step, latest.histogram_value.bucket]
    contents = events.PluginTagToContent("hparams")
    start, end = (
        plugin_data_pb2.HParamsPluginData.FromString(contents[f"_hparams_/session_{part}_info"])
        for part in ("start", "end")
    )
    for name, value in start.session_start_info.hparams.items():
        run["parameters"][name] = getattr(value, value.WhichOneof("kind"))
    run["status"] = events.Tensors("_lockstep_/status")[-1].tensor_proto.string_val[0].decode()
    run["hparams_status"] = api_pb2.Status.Name(end.session_end_info.status)
    return run


answer(read)

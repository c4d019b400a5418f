"""The built-in tasks, as `module:Class` strings so that listing them imports none."""

TASKS = {
    "eqa": "hogwild.workloads.eqa.task:Eqa",
    "images": "hogwild.workloads.images.task:Images",
    "seq2seq": "hogwild.workloads.seq2seq.task:Seq2Seq",
    "tbsm": "hogwild.workloads.tbsm.task:Tbsm",
    "vcr": "hogwild.workloads.vcr.task:Vcr",
}
DEFAULT_TASK = "eqa"

"""The tasks that the benchmarks train, as `module:Class` strings so that naming them imports none."""

SYNTHETIC = {name: f"benchmarks.tasks.synthetic:{name.title()}" for name in ("ques", "mlp", "cnn", "tables")}
FASHION = "benchmarks.tasks.fashion:Fashion"
RATINGS = "benchmarks.tasks.ratings:Ratings"
FRAMES = "benchmarks.tasks.frames:Frames"
WITNESS = "benchmarks.tasks.witness:Witness"

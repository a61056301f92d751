from pipeline.cli import app

app(prog_name="trt-pipeline")

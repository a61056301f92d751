"""Writes report.html, one page that needs nothing else."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import yaml

from pipeline.files import write_atomically
from pipeline.report.tables import Table, remarks, tables


def write_page(path: Path, report: Mapping[str, Any], manifest: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    keys = ["name", "op", "precision", "impl", "fused_into"]
    built = Table("Ops as built", keys, [[op.get(key, "") for key in keys] for op in report["ops"]], len(keys))
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("page.html").render(
        report=report,
        manifest=manifest,
        remarks=remarks(report),
        tables=[*tables(report), built],
        config=yaml.safe_dump(
            json.loads(json.dumps(config, default=str)), sort_keys=False, default_flow_style=None, allow_unicode=True
        ),
    )
    write_atomically(path, page.encode())

"""What a run has to say on its checkpoint's model card."""

from sparseframe.checkpoint.card import Facts
from sparseframe.pipeline.report.record import versions
from sparseframe.pipeline.report.summary import PipelineReport
from sparseframe.pipeline.sources import Source


def facts(report: PipelineReport, source: Source) -> Facts:
    remarks = [f"The steps were: {', '.join(report.kinds)}. The task is {report.task}."]
    if report.quality:
        remarks.append("A loss is in points, or in percent for perplexity, and has its paired bootstrap interval.")
    else:
        remarks.append("Its quality has not been measured.")
    if report.latency:
        remarks.append(f"It was timed on {versions()['machine']}. Another processor gives other times.")
    else:
        remarks.append("Its speed has not been measured.")
    remarks += [f"It is past the run's quality gate: {failure}." for failure in report.gate_failures]
    return Facts(rows=list(report.rows()), remarks=remarks, base=source.hub_name, commit=source.commit)

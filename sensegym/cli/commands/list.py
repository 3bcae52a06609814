def command(json: bool = False) -> None:
    """List the tasks and the schedulers.

    Args:
        json: Print only JSON.
    """
    from rich.constrain import Constrain

    from sensegym.cli.output import emit
    from sensegym.core.registry import TASKS
    from sensegym.evaluation.protocol import load_protocol
    from sensegym.report.tables import PAGE_WIDTH, Table
    from sensegym.scheduling.registry import list_schedulers, scheduler_summary

    ranked = load_protocol().tasks
    tasks = [{"id": id, "ranked": id in ranked, "summary": task.summary} for id, task in TASKS.items()]
    schedulers = [{"name": name, "summary": scheduler_summary(name)} for name in list_schedulers()]
    tables = [
        Table("Tasks", ["id", "ranked", "summary"], (list(task.values()) for task in tasks)),
        Table("Schedulers", ["name", "summary"], (list(entry.values()) for entry in schedulers)),
    ]
    emit(
        json, {"tasks": tasks, "schedulers": schedulers}, *(Constrain(table, PAGE_WIDTH) for table in tables)
    )

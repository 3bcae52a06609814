import hashlib
from pathlib import Path


def command(
    out: Path = Path("runs/worldmodel"), seed: int = 0, episodes: int = 250, json: bool = False
) -> None:
    """Record random pushes on real gym-pusht, and print the file's SHA-256.

    This re-creates the corpus of The Vacuity Barrier, with a random target every 10 steps, in about 70 CPU
    seconds. With the libraries of constraints.txt, the default corpus's hash begins d1a58ab4df4e5b51.
    `sensegym.worldmodel.corpus.load_corpus` reads the file. No other command needs it.

    Args:
        out: The folder for corpus.npz. The name gets a number if it would replace another corpus.
        seed: Fixes the starts and the targets.
        episodes: How many episodes of 200 steps. The first 200 are for training, and the rest are held out.
        json: Print only JSON.
    """
    from sensegym.cli.output import emit
    from sensegym.errors import check_count
    from sensegym.report.output_files import save_outputs
    from sensegym.report.progress import progress
    from sensegym.worldmodel.corpus import record_corpus, save_corpus

    out.mkdir(parents=True, exist_ok=True)
    corpus = record_corpus(progress(range(check_count("episodes", episodes)), "Recording"), seed)
    (path,) = save_outputs(out, {"corpus{}.npz": lambda path: save_corpus(path, corpus)})
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    emit(json, {"path": str(path), "sha256": digest}, f"{digest}  {path}")

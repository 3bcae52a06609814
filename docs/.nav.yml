# A page that is added to one of these folders is listed by itself.
nav:
  - Home: index.md
  - Results and limits: about.md
  - concepts.md
  - tutorials
  - guides
  - papers
  - reference
  - Leaderboard: board/index.html
  - Submitting: submitting.md
  - speed.md
  - contributing.md
  - changelog.md

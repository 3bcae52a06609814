nav: [scheduler.md, own-env.md, filter.md, chunks.md, certify.md]
append_unmatched: true

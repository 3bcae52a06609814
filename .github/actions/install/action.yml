name: install
description: Python, and SenseGym from this checkout with the pinned libraries.

inputs:
  extras:
    description: Extras in brackets, such as [dev].
    default: ""
  python-version:
    description: By default, the one in .python-version.
    default: ""

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        python-version-file: ${{ !inputs.python-version && '.python-version' || '' }}
    - shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: python -m pip install --quiet --constraint constraints.txt --editable ".$EXTRAS"

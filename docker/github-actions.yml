# For the repository that holds your recipe.toml: save it under .github/workflows/, and set the two variables.
name: Export

on:
  push:
    paths: [recipe.toml]
  workflow_dispatch:

permissions:
  contents: read
  id-token: write

concurrency: export

jobs:
  export:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install weightcast
        run: pip install "weightcast[s3] @ git+${WEIGHTCAST_GIT_URL}"
        env:
          WEIGHTCAST_GIT_URL: ${{ vars.WEIGHTCAST_GIT_URL }}
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.EXPORT_ROLE_ARN }}
          aws-region: us-east-1
      - name: Export what has changed
        run: weightcast apply recipe.toml --json > result.json
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: result
          path: result.json

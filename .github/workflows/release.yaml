name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "appVersion: $version" charts/tailrace/Chart.yaml
          grep -Fx "## $version" CHANGELOG.md
          echo "VERSION=$version" >>"$GITHUB_ENV"
      - name: Build the image
        run: |
          docker build --tag "$IMAGE:$VERSION" .
          docker run --rm "$IMAGE:$VERSION" --version
      - name: Push the image
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$IMAGE:$VERSION"
      - name: Publish the binary, the chart and the CRDs
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          mkdir dist
          docker cp "$(docker create "$IMAGE:$VERSION"):/usr/local/bin/tailrace" dist/tailrace-linux-amd64
          docker run --rm "$IMAGE:$VERSION" crds >dist/crds.yaml
          sed -i "s|^  repository: tailrace$|  repository: $IMAGE|" charts/tailrace/values.yaml
          helm package charts/tailrace --destination dist
          awk -v heading="## $VERSION" '/^## / { inside = $0 == heading; next } inside' CHANGELOG.md >notes.md
          gh release create "$GITHUB_REF_NAME" dist/* --notes-file notes.md

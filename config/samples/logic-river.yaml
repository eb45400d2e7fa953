# A LogicRiver that builds a small data mart every night from the tables that quickstart.yaml loads.
# It expects a table named orders with the columns region and amount. See docs/logic-rivers.md.
# To run it immediately: tailrace run-now daily
apiVersion: tailrace.dev/v1alpha1
kind: LogicRiver
metadata:
  name: daily
spec:
  target: {name: warehouse}
  schedule: "0 2 * * *"
  timeZone: Europe/Berlin
  variables: {threshold: 100}
  steps:
    - name: refresh
      river: {name: shop}
      timeout: 30m
    - name: regions
      sql: SELECT DISTINCT region FROM shop.orders
      into: {variable: regions, list: true}
    - name: any-orders
      condition:
        branches:
          - when: {left: "{{regions}}", operator: IsEmpty}
            action: Stop
    - name: each-region
      loop:
        over: regions
        as: region
        steps:
          - name: totals
            sql: |
              SELECT {{region}} AS region, count(*) AS orders, sum(amount) AS amount
              FROM shop.orders WHERE region = {{region}}
            into: {table: mart.totals, key: [region]}
            retries: 2
    - name: publish
      parallel:
        steps:
          - name: export
            sql: SELECT * FROM mart.totals
            into: {file: totals.parquet}
          - name: rank
            sequence:
              steps:
                - name: large
                  sql: SELECT region, amount FROM mart.totals WHERE amount > {{threshold}}
                  into: {variable: large, list: true}
                - name: score
                  python:
                    image: python:3.13-slim
                    script: |
                      import tailrace

                      rows = sorted(tailrace.variables["large"], key=lambda row: -row["amount"])
                      print(len(rows), "regions are above the threshold")
                      tailrace.return_table(enumerate((row["region"] for row in rows), 1), columns=["rank", "region"])
                  into: {table: mart.ranks}

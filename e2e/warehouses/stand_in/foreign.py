"""An engine that others wrote, in place of our translation. Tables are read back through it too."""

from engine import Engine, Result


class Foreign(Engine):
    quote = '"'

    def execute(self, sql: str) -> Result:
        raise NotImplementedError

    def special(self, sql: str, db: object) -> Result:
        return self.execute(sql)

    def everything(self, schema: str, table: str) -> Result:
        return self.run(f"SELECT * FROM {self.quote}{schema}{self.quote}.{self.quote}{table}{self.quote}")

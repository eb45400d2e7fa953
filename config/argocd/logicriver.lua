-- Argo CD's health check for a LogicRiver. One that is scheduled or running does not block a sync wave.
local health = { status = "Progressing", message = "Waiting for the operator to observe this spec" }
if obj.status and obj.status.observedGeneration == obj.metadata.generation then
  for _, condition in ipairs(obj.status.conditions or {}) do
    if condition.status == "True" then
      local ready = obj.status.phase == "Suspended" and "Suspended" or "Healthy"
      local statuses = { Ready = ready, Stalled = "Degraded", Reconciling = "Progressing" }
      health = { status = statuses[condition.type] or health.status, message = condition.message }
    end
  end
end
return health

-- Argo CD's health check for a Target.
local health = { status = "Progressing", message = "Waiting for the operator to check this spec" }
if obj.status and obj.status.observedGeneration == obj.metadata.generation then
  for _, condition in ipairs(obj.status.conditions or {}) do
    if condition.status == "True" then
      local statuses = { Ready = "Healthy", Stalled = "Degraded", Reconciling = "Progressing" }
      health = { status = statuses[condition.type] or health.status, message = condition.message }
    end
  end
end
return health

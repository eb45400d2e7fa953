-- Argo CD's health check for a River. It is Healthy during a snapshot, so a long backfill does not block a sync wave.
local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for the worker to observe this spec" }
end

local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end
local ready = conditions.Ready or {}
local problem = conditions.Stalled or conditions.Lagging

if status.phase == "Suspended" then
  return { status = "Suspended", message = ready.message }
elseif problem then
  return { status = "Degraded", message = problem.message }
elseif ready.status == "True" then
  return { status = "Healthy", message = (conditions.Synced or ready).message }
elseif status.phase == "Degraded" and ready.reason ~= "PodStarting" then
  return { status = "Degraded", message = ready.message }
end
return { status = "Progressing", message = ready.message or "Waiting for a status" }

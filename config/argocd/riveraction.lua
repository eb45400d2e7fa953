-- Argo CD's health check for a RiverAction. A later sync wave waits until it has succeeded.
local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for a status" }
end
local ended = { Succeeded = "Healthy", Failed = "Degraded" }
return { status = ended[status.phase] or "Progressing", message = status.message }

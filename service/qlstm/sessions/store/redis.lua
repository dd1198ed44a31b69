-- Every operation of the Redis store, each atomic. ARGV holds its name and its arguments, a msgpack array.
--
-- A slot is a key that was claimed: a hash of epoch, kind ('vacant', 'session' or 'expired'), due (when it moves on),
-- and for a session its version and data. Nothing has a TTL, so no volatile-* policy can evict it.
-- Redis does not roll a script back, but it refuses only a script's first write when it is out of memory or disk.

local PREFIX = 'qlstm:'
local SLOT, BUNDLE = PREFIX .. 'slot:', PREFIX .. 'bundle:'
local EPOCH = PREFIX .. 'epoch'
local SCHEDULE = PREFIX .. 'schedule' -- Slots, by a time at or before their due. A sweep corrects it, so steps need not.
local USERS = PREFIX .. 'users' -- The number of sessions of each version.
local TOMBSTONES = PREFIX .. 'tombstones'
local LEASES = PREFIX .. 'leases' -- Bundles, by the time until which they stay without sessions.

local call = redis.call

local function uncount(kind, version)
  if kind == 'expired' then
    call('DECR', TOMBSTONES)
  elseif kind == 'session' and call('HINCRBY', USERS, version, -1) == 0 then
    call('HDEL', USERS, version)
  end
end

local function remove(key)
  local slot = call('HMGET', SLOT .. key, 'kind', 'version')
  call('DEL', SLOT .. key)
  call('ZREM', SCHEDULE, key)
  uncount(slot[1], slot[2])
end

local function expire(key, due)
  remove(key)
  call('HSET', SLOT .. key, 'kind', 'expired', 'due', due)
  call('ZADD', SCHEDULE, due, key)
  call('INCR', TOMBSTONES)
end

-- Follows the clock where it can, so that epochs do not repeat even after the server has lost its data.
local function next_epoch()
  local clock = call('TIME')
  local epoch = math.max((call('GET', EPOCH) or 0) + 1, clock[1] * 1000000 + clock[2])
  call('SET', EPOCH, string.format('%.0f', epoch))
  return epoch
end

local operations = {}

function operations.claim(keys, now, vacant_until, expired_until)
  local epoch, found = next_epoch(), {}
  local epoch_text = string.format('%.0f', epoch)
  for index, key in ipairs(keys) do
    local slot = call('HMGET', SLOT .. key, 'kind', 'due', 'version', 'data')
    local kind, due = slot[1] or 'vacant', tonumber(slot[2])
    if kind == 'session' and due <= now and slot[3] ~= '' then
      expire(key, expired_until)
      kind = 'expired'
    elseif kind ~= 'session' then
      call('HSET', SLOT .. key, 'kind', kind, 'due', math.max(due or 0, vacant_until))
      call('ZADD', SCHEDULE, 'NX', vacant_until, key)
    end
    call('HSET', SLOT .. key, 'epoch', epoch_text)
    found[index] = kind == 'session' and { slot[3], slot[2], slot[4] } or kind
  end
  return { epoch, found }
end

function operations.commit(versions, writes, deletes, checks)
  for _, version in ipairs(versions) do
    if version ~= '' and call('EXISTS', BUNDLE .. version) == 0 then
      return version
    end
  end
  local fenced, doomed = {}, {}
  -- The slot, if the entry carries its epoch.
  local function held(entry)
    local slot = call('HMGET', SLOT .. entry[1], 'epoch', 'kind', 'version', 'due')
    if tonumber(slot[1]) == entry[2] then
      return slot
    end
    fenced[#fenced + 1] = entry[1]
  end
  for _, check in ipairs(checks) do
    held(check)
  end
  for _, delete in ipairs(deletes) do
    if held(delete) then
      doomed[#doomed + 1] = delete[1]
    end
  end
  for _, write in ipairs(writes) do
    local slot, key, version, due = held(write), write[1], write[3], write[4]
    if slot then
      call('HSET', SLOT .. key, 'due', due, 'data', write[5])
      if slot[2] ~= 'session' or slot[3] ~= version then
        call('HSET', SLOT .. key, 'kind', 'session', 'version', version)
        call('HINCRBY', USERS, version, 1)
        uncount(slot[2], slot[3])
      end
      if slot[2] ~= 'session' or due < tonumber(slot[4]) then
        call('ZADD', SCHEDULE, due, key)
      end
    end
  end
  for _, key in ipairs(doomed) do
    remove(key)
  end
  return fenced
end

function operations.put_bundle(version, data, kept_until)
  call('SET', BUNDLE .. version, data, 'NX')
  call('ZADD', LEASES, 'GT', kept_until, version)
end

function operations.get_bundle(version)
  return call('GET', BUNDLE .. version)
end

function operations.sweep(now, most, expired_until, keep, kept_until)
  local keys, expired = call('ZRANGEBYSCORE', SCHEDULE, '-inf', now, 'LIMIT', 0, most), {}
  -- A write that frees memory goes first, which lets the rest through on a server that is full.
  call('DEL', PREFIX .. 'nothing')
  for _, key in ipairs(keys) do
    local slot = call('HMGET', SLOT .. key, 'kind', 'due', 'version')
    if slot[1] and tonumber(slot[2]) > now then
      call('ZADD', SCHEDULE, slot[2], key)
    elseif slot[1] == 'session' and slot[3] ~= '' then
      expire(key, expired_until)
      expired[#expired + 1] = key
    else
      remove(key)
    end
  end
  for _, version in ipairs(keep) do
    call('ZADD', LEASES, 'XX', 'GT', kept_until, version)
  end
  for _, version in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', now)) do
    if call('HEXISTS', USERS, version) == 0 then
      call('DEL', BUNDLE .. version)
      call('ZREM', LEASES, version)
    end
  end
  return { expired, #keys }
end

function operations.counts()
  local sessions = -(call('HGET', USERS, '') or 0)
  for _, count in ipairs(call('HVALS', USERS)) do
    sessions = sessions + count
  end
  return { sessions, tonumber(call('GET', TOMBSTONES) or 0), call('ZCARD', LEASES) }
end

return operations[ARGV[1]](unpack(cmsgpack.unpack(ARGV[2])))

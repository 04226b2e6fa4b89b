-- Runs the script in Lua 5.4, on calls from lua54.rs, and compares its replies with those of Redis.
-- The argument says what struct.unpack returns: "floats" or "integers".

local function read_words()
  local count, words = io.read(4), {}
  if not count then return end
  for i = 1, string.unpack('>I4', count) do words[i] = io.read((string.unpack('>I4', io.read(4)))) end
  return words
end

local struct = {}

function struct.unpack(format, text, position)
  local values = { string.unpack(format, text, position) }
  for i = 1, arg[1] == 'floats' and #values - 1 or 0 do values[i] = values[i] + 0.0 end
  return table.unpack(values)
end

-- To Redis, "c0" is a string of any length.
function struct.pack(format, ...)
  local text = ''
  for _, value in ipairs({ ... }) do text = type(value) == 'string' and value or text end
  return string.pack(format:gsub('c0', 'c' .. #text), ...)
end

local stored, commands = {}, {}

function commands.MGET(...)
  local values = {}
  for i, key in ipairs({ ... }) do values[i] = stored[key] or false end
  return values
end

local function integer(text)
  return assert(text:match('^%d+$') and math.tointeger(text), text)
end

function commands.GETRANGE(key, first, last)
  return (stored[key] or ''):sub(integer(first) + 1, integer(last) + 1)
end

function commands.SETRANGE(key, offset, text)
  local old, start = stored[key], integer(offset)
  stored[key] = old:sub(1, start) .. ('\0'):rep(start - #old) .. text .. old:sub(start + #text + 1)
end

function commands.SET(key, value, option, seconds)
  stored[key] = (option == 'KEEPTTL' or integer(seconds)) and value
end

function commands.EXPIRE(_, seconds) integer(seconds) end
function commands.DEL(key) stored[key] = nil end

-- Servers differ in how they would turn a number into text, so none may be passed.
local function call(name, ...)
  for _, word in ipairs({ ... }) do assert(type(word) == 'string', name) end
  return commands[name](...)
end

local globals = setmetatable({ struct = struct, redis = { call = call, pcall = call } }, { __index = _G })
local script, calls = assert(load(read_words()[1], 'script', 't', globals)), 0
for words in read_words do
  local reply = table.remove(words)
  local plain = table.remove(words)
  globals.ARGV, globals.KEYS, calls = { table.remove(words), plain }, words, calls + 1
  assert(script() == reply, 'another reply to call ' .. calls)
end
print(calls .. ' replies are the same')

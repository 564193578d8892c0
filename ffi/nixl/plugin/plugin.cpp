// The file that NIXL loads. It turns NIXL's C++ calls into calls of libfanrail_nixl.so, which has
// all the logic.
//
// NIXL loads this file through a symbolic link in its own folder, from where no relative library
// path works. So it links only the system's libraries, and opens that one beside its real file.

#include <dlfcn.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "nixl.hpp"

using namespace nixl_abi;

namespace {

// Down to `Library`, these are the types of ../src/abi.rs.

struct Bytes {
    const char *start = "";
    std::size_t len = 0;
};

struct Pair {
    Bytes key, value;
};

struct Output {
    void *context = nullptr;
    bool (*put)(void *context, Pair) = nullptr;
};

enum class Verb : std::uint32_t {
    DescribeAgent,
    AddAgent,
    Connect,
    RemoveAgent,
    Register,
    Deregister,
    DescribeMemory,
    LoadRemote,
    LoadLocal,
    Unload,
    PrepareRead,
    PrepareWrite,
    Post,
    PostAndNotify,
    Check,
    Release,
    Notify,
    TakeNotifications,
    QueryFile,
};

struct Call {
    Verb verb;
    Memory kind = HOST;
    Handle handle = 0;
    Range range = {};
    Bytes agent = {}, text = {};
    const Descriptor *ours = nullptr, *theirs = nullptr;
    std::size_t count = 0;
    Output output = {};
};

struct Library {
    const char *version;
    bool (*accepts)(const char *nixl, const char *link);
    void (*list_settings)(Output);
    void *(*create)(Bytes backend, Bytes agent, const Pair *parameters, std::size_t count);
    void (*destroy)(void *);
    std::int64_t (*call)(const void *, const Call *);
};

const Library *library;

constexpr char OWN_NAME[] = "FANRAIL";

Bytes bytes(const Text &text) { return {text.data(), text.size()}; }

void add(Text &text, Pair pair) { text.assign(pair.value.start, pair.value.len); }

template <class Pairs> void add(Pairs &pairs, Pair pair) {
    auto &[key, value] = pair;
    pairs.insert(pairs.end(), {Text(key.start, key.len), Text(value.start, value.len)});
}

template <class Target> Output into(Target &target) {
    return {&target, [](void *context, Pair pair) {
                // An exception must not unwind into Rust.
                try {
                    add(*static_cast<Target *>(context), pair);
                    return true;
                } catch (...) {
                    return false;
                }
            }};
}

class Fanrail final : public Backend {
    std::unique_ptr<void, void (*)(void *)> backend;
    bool has_own_name;

    Status run(const Call &call) { return static_cast<Status>(library->call(backend.get(), &call)); }

    Status make(Handle &handle, const Call &call) {
        std::int64_t result = library->call(backend.get(), &call);
        if (result < 0) return static_cast<Status>(result);
        handle = result;
        return SUCCESS;
    }

  public:
    Fanrail(const Creation &creation, decltype(backend) started)
        : Backend(creation), backend(std::move(started)),
          has_own_name(creation.backend == OWN_NAME) {}

    // A caller that asks for UCX expects its files to go to the back end that it chose for them.
    std::vector<Memory> kinds_of_memory() override {
        return has_own_name ? std::vector{HOST, GPU, nixl_abi::FILE} : std::vector{HOST, GPU};
    }

    Status describe_agent(Text &text) override {
        return run({.verb = Verb::DescribeAgent, .output = into(text)});
    }

    Status add_agent(const Text &agent, const Text &description) override {
        return run({.verb = Verb::AddAgent, .agent = bytes(agent), .text = bytes(description)});
    }

    Status connect(const Text &agent) override {
        return run({.verb = Verb::Connect, .agent = bytes(agent)});
    }

    Status remove_agent(const Text &agent) override {
        return run({.verb = Verb::RemoveAgent, .agent = bytes(agent)});
    }

    Status register_memory(const Registration &it, const Memory &kind, Handle &made) override {
        return make(made, {.verb = Verb::Register, .kind = kind, .range = it.range,
                           .text = bytes(it.info)});
    }

    Status deregister_memory(Handle memory) override {
        return run({.verb = Verb::Deregister, .handle = memory});
    }

    Status describe_memory(Handle memory, Text &text) override {
        return run({.verb = Verb::DescribeMemory, .handle = memory, .output = into(text)});
    }

    Status load_remote_target(const Registration &it, const Memory &kind, const Text &agent,
                              Handle &made) override {
        return make(made, {.verb = Verb::LoadRemote, .kind = kind, .range = it.range,
                           .agent = bytes(agent), .text = bytes(it.info)});
    }

    Status load_local_target(Handle memory, Handle &made) override {
        return make(made, {.verb = Verb::LoadLocal, .handle = memory});
    }

    Status unload_target(Handle target) override {
        return run({.verb = Verb::Unload, .handle = target});
    }

    Status prepare(const Operation &operation, const Descriptors &ours, const Descriptors &theirs,
                   const Text &agent, Handle &made, const PostOptions *) override {
        if (operation > WRITE || ours.items.size() != theirs.items.size()) return NOT_SUPPORTED;
        return make(made, {.verb = operation == WRITE ? Verb::PrepareWrite : Verb::PrepareRead,
                           .agent = bytes(agent), .ours = ours.items.data(),
                           .theirs = theirs.items.data(), .count = ours.items.size()});
    }

    Status post(const Operation &, const Descriptors &, const Descriptors &, const Text &,
                Handle &request, const PostOptions *options) override {
        if (!options || !options->has_notification) {
            return run({.verb = Verb::Post, .handle = request});
        }
        return run({.verb = Verb::PostAndNotify, .handle = request,
                    .text = bytes(options->notification)});
    }

    Status check(Handle request) override { return run({.verb = Verb::Check, .handle = request}); }

    Status release(Handle request) override {
        return run({.verb = Verb::Release, .handle = request});
    }

    Status notify(const Text &agent, const Text &notification) override {
        return run({.verb = Verb::Notify, .agent = bytes(agent), .text = bytes(notification)});
    }

    Status take_notifications(std::vector<std::pair<Text, Text>> &list) override {
        return run({.verb = Verb::TakeNotifications, .output = into(list)});
    }

    Status query_files(const List<Registration> &files,
                       std::vector<std::optional<Parameters>> &answers) override {
        answers.assign(files.items.size(), std::nullopt);
        for (std::size_t at = 0; at < answers.size(); at++) {
            Parameters facts;
            Status status = run({.verb = Verb::QueryFile, .kind = files.kind,
                                 .text = bytes(files.items[at].info), .output = into(facts)});
            if (status != SUCCESS) return status;
            if (!facts.empty()) answers[at] = std::move(facts);
        }
        return SUCCESS;
    }
};

Backend *create(const Creation *creation) try {
    std::vector<Pair> pairs;
    for (auto &[key, value] : *creation->parameters) pairs.push_back({bytes(key), bytes(value)});
    std::unique_ptr<void, void (*)(void *)> backend(
        library->create(bytes(creation->backend), bytes(creation->agent), pairs.data(), pairs.size()),
        library->destroy);
    return backend ? new Fanrail(*creation, std::move(backend)) : nullptr;
} catch (...) {
    return nullptr;
}

Parameters default_parameters() {
    Parameters parameters;
    library->list_settings(into(parameters));
    return parameters;
}

Plugin plugin = {
    .interface_version = 1,
    .create = create,
    .destroy = [](Backend *backend) { delete backend; },
    .name = [] { return +OWN_NAME; },
    .version = [] { return library->version; },
    .default_parameters = default_parameters,
    .kinds_of_memory = [] { return std::vector{HOST, GPU, nixl_abi::FILE}; },
};

const Library *open_library(const char *link) {
    char real[PATH_MAX];
    if (!realpath(link, real)) return nullptr;
    Text path = Text(real, std::strrchr(real, '/')) + "/libfanrail_nixl.so";
    // Its threads and exit handlers outlast every agent.
    void *handle = dlopen(path.c_str(), RTLD_NOW | RTLD_NODELETE);
    return static_cast<const Library *>(handle ? dlsym(handle, "FANRAIL_NIXL") : nullptr);
}

} // namespace

// No C++ type has crossed between NIXL and us yet, so an unknown NIXL can be refused safely.
extern "C" [[gnu::visibility("default")]] Plugin *nixl_plugin_init() {
    Dl_info ours, nixl;
    if (!dladdr(&plugin, &ours) || !dladdr(__builtin_return_address(0), &nixl)) return nullptr;
    // NIXL calls this once for each of our names, and earlier back ends go on using the library.
    if (!library && !(library = open_library(ours.dli_fname))) {
        const char *why = dlerror();
        std::fprintf(stderr, "fanrail: error: cannot load the back end for NIXL: %s. Run "
                             "`python -m fanrail nixl install`, which links it instead of copying it\n",
                     why ? why : "its link leads nowhere");
        return nullptr;
    }
    return library->accepts(nixl.dli_fname, ours.dli_fname) ? &plugin : nullptr;
}

extern "C" [[gnu::visibility("default")]] void nixl_plugin_fini() {}

// The limits of control groups: both versions as files in a mount namespace, and a real one.
#include "os/container.hpp"

#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "support/group.hpp"

namespace unisono::test {
namespace {

namespace files = std::filesystem;

constexpr size_t kMebibyte = 1 << 20;

std::string in_bytes(size_t mebibytes) { return std::to_string(mebibytes * kMebibyte); }

class Container : public testing::Test {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "it needs the right to mount";
  }

  // Runs `body` in a child that sees `table` as its control groups, and `contents` as their files.
  static void with_groups(const std::string& table,
                          const std::map<std::string, std::string>& contents,
                          const std::function<void()>& body) {
    const Child child([&] {
      ASSERT_EQ(unshare(CLONE_NEWNS), 0);
      ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
      const files::path root = "/sys/fs/cgroup";
      ASSERT_EQ(mount("none", root.c_str(), "tmpfs", 0, nullptr), 0);
      for (const auto& [name, text] : contents) {
        files::create_directories((root / name).parent_path());
        std::ofstream(root / name) << text << '\n';
      }
      std::ofstream(root / "table") << table;
      ASSERT_EQ(mount((root / "table").c_str(), "/proc/self/cgroup", nullptr, MS_BIND, nullptr), 0);
      body();
    });
  }

  static void expect_limits(double cpus, size_t mebibytes_left) {
    EXPECT_EQ(internal::cpu_quota().value().cpus, cpus);
    EXPECT_NO_THROW(internal::require_memory((mebibytes_left - 10) * kMebibyte));
    EXPECT_FAILS(internal::require_memory(mebibytes_left * kMebibyte), Code::out_of_memory, {},
                 {"only " + std::to_string(mebibytes_left) + " MiB left"});
  }
};

TEST_F(Container, OfVersion2HasTheTightestLimitsOfItsAncestors) {
  with_groups("0::/pod/app\n",
              {{"pod/cpu.max", "150000 100000"},
               {"pod/app/cpu.max", "max 100000"},
               {"pod/app/memory.max", "max"},
               {"pod/memory.max", in_bytes(500)},
               {"pod/memory.current", in_bytes(450)},
               {"pod/memory.swap.max", "0"},
               {"pod/memory.stat", "shmem " + in_bytes(300) + "\ninactive_file " + in_bytes(40) +
                                       "\nactive_file " + in_bytes(10)}},
              [] { expect_limits(1.5, 100); });
}

TEST_F(Container, OfVersion1MaySeeItsOwnGroupAtTheMountPoint) {
  with_groups("5:cpuset:/\n4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n0::/\n",
              {{"cpu/cpu.cfs_quota_us", "50000"},
               {"cpu/cpu.cfs_period_us", "100000"},
               {"memory/memory.limit_in_bytes", in_bytes(100)},
               {"memory/memory.usage_in_bytes", in_bytes(60)},
               {"memory/memory.memsw.limit_in_bytes", in_bytes(100)},
               {"memory/memory.memsw.usage_in_bytes", in_bytes(60)},
               {"memory/memory.stat", "inactive_file 1\ntotal_inactive_file " + in_bytes(20)}},
              [] {
                expect_limits(0.5, 60);
                EXPECT_FAILS(Collectives().allocate(100 * kMebibyte), Code::out_of_memory, {});
              });
}

TEST_F(Container, WithoutLimitsRefusesNothing) {
  with_groups("4:cpu:/\n3:memory:/\n",
              {{"cpu/cpu.cfs_quota_us", "-1"},
               {"cpu/cpu.cfs_period_us", "100000"},
               {"memory/memory.limit_in_bytes", "9223372036854771712"}},
              [] {
                EXPECT_FALSE(internal::cpu_quota());
                EXPECT_NO_THROW(internal::require_memory(SIZE_MAX));
              });
}

// A new control group below this process's own, with a memory limit. Empty if none can be made.
files::path limited_group(size_t mebibytes) {
  std::ifstream table("/proc/self/cgroup");
  for (std::string line; std::getline(table, line);) {
    const bool is_version_1 = line.find(":memory:") != std::string::npos;
    if (!is_version_1 && !line.starts_with("0::")) continue;
    files::path group = std::string("/sys/fs/cgroup") + (is_version_1 ? "/memory" : "") +
                        line.substr(line.find('/')) + "/unisono-test-" + std::to_string(getpid());
    std::error_code ignored;
    if (!files::create_directory(group, ignored)) continue;
    const auto set = [&](const char* name, const std::string& text) {
      return files::exists(group / name) && std::ofstream(group / name) << text << std::flush;
    };
    if (set("memory.limit_in_bytes", in_bytes(mebibytes)) ||
        set("memory.max", in_bytes(mebibytes))) {
      std::ignore =
          set("memory.memsw.limit_in_bytes", in_bytes(mebibytes)) || set("memory.swap.max", "0");
      return group;
    }
    files::remove(group, ignored);
  }
  return {};
}

TEST_F(Container, AnAllocationPastItsLimitIsAnErrorAndNotAKill) {
  const files::path group = limited_group(400);
  if (group.empty()) GTEST_SKIP() << "it needs the right to make a control group";
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 3, [&](int rank) {
    ASSERT_TRUE(std::ofstream(group / "cgroup.procs") << getpid() << std::flush);
    Communicator comm = connect(id, rank, 3, test_options());
    // In the second, each rank's copy would fit alone.
    for (const size_t mebibytes : {1000, 200}) {
      EXPECT_THAT([&] { comm.allocate<char>(mebibytes * kMebibyte); },
                  testing::Throws<Error>(testing::Property(&Error::code, Code::out_of_memory)));
    }
    for (int repeat = 0; repeat < 3; ++repeat)
      EXPECT_EQ(comm.allocate<char>(70 * kMebibyte).size(), 70 * kMebibyte);
    expect_usable(comm);
  });
  eventually([&] { return rmdir(group.c_str()) == 0; });
}

}  // namespace
}  // namespace unisono::test
